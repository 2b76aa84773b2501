-- Sends the file that is named after `--` as the whole request, and prints the totals as JSON.

-- A busy uvicorn takes a moment to accept all connections, so the first replies are not counted.
local WARM_UP_S = 0.5

local ffi = require("ffi")
ffi.cdef("typedef struct { long s; long us; } moment; int gettimeofday(moment *, void *);")
local moment = ffi.new("moment")
local thread, counting_from

local function now()
  ffi.C.gettimeofday(moment, nil)
  return tonumber(moment.s) + tonumber(moment.us) / 1e6
end

function setup(only_thread)
  thread = only_thread
end

function init(args)
  local request = assert(io.open(args[1], "rb")):read("*a")
  -- wrk calls this once, whereas it would call a function `request` each time.
  wrk.format = function() return request end
  replies, refused = 0, 0
  counting_from = now() + WARM_UP_S
end

function response(status)
  if status < 200 or status > 299 then
    refused = refused + 1
  elseif now() >= counting_from then
    replies = replies + 1
  end
end

function done(summary)
  local errors = summary.errors
  print(string.format(
    '{"rate": %f, "refused": %d, "socket_errors": %d}',
    thread:get("replies") / (summary.duration / 1e6 - WARM_UP_S),
    thread:get("refused"),
    errors.connect + errors.read + errors.write + errors.timeout
  ))
end
