-- Sends the file that is named after `--` as the whole request, and prints the totals as JSON.

local threads = {}

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  local request = assert(io.open(args[1], "rb")):read("*a")
  -- wrk calls this once, whereas it would call a function `request` each time.
  wrk.format = function() return request end
  refused = 0
end

-- wrk's own count leaves out redirects.
function response(status)
  if status < 200 or status > 299 then refused = refused + 1 end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"replies": %d, "microseconds": %d, "p99": %d, "refused": %d, "socket_errors": %d}',
    summary.requests, summary.duration, latency:percentile(99), threads[1]:get("refused"),
    errors.connect + errors.read + errors.write + errors.timeout
  ))
end
