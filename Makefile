PYTHON ?= python3
UV := .venv-uv/bin/uv
# Arguments for pytest, such as a file.
TESTS ?=
# Parts of test-all to leave out, such as test-engines.
SKIP ?=
# More workers than cores pay off, since Triton pauses for a second in each load and unload.
WORKERS ?= 4

# uv does not read pip's settings, which is where a mirror or a wheel folder is usually named.
ifdef PIP_INDEX_URL
export UV_INDEX_URL ?= $(PIP_INDEX_URL)
endif
ifdef PIP_FIND_LINKS
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
endif
export MLFLOW_DISABLE_TELEMETRY := true
# Without bytecode, each of the many imports of MLflow takes three times as long.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := -m pytest -n $(WORKERS) --dist loadgroup --no-loadscope-reorder

.PHONY: demo test test-all test-long test-mlflow2 test-engines test-installs test-server lint docs examples bench clean

demo: .venv-demo/.ready
	.venv-demo/bin/python examples/sklearn_pipeline.py

# Needs only Python, make and a package index.
test: .venv/.ready
	.venv/bin/python $(PYTEST) -m 'not slow and not extended' $(TESTS)

# Also needs Java 17, Prometheus, Chromium, git, unshare, micromamba,
# and Python 3.10 and 3.13 (which uv downloads if they are missing).
test-all: $(filter-out $(SKIP),test test-long test-mlflow2 test-engines test-installs)

test-long: .venv-all/.ready .venv-kubernetes/.ready
	.venv-all/bin/python $(PYTEST) -m 'slow or extended' $(TESTS)

test-mlflow2: .venv-mlflow2/.ready
	.venv-mlflow2/bin/python $(PYTEST) -m 'core and not extended' $(TESTS)

test-engines: .venv-all/.ready .venv-flink/.ready
	.venv-all/bin/python -m pytest tests/engines/spark.py
	.venv-all/bin/python -m pytest tests/engines/spark_connect.py
	.venv-flink/bin/python -m pytest tests/engines/flink.py

test-installs: .venv/.ready
	bash .ci/installs

# Against the server at TRITON_URL, whose empty repository is the folder TRITON_MODEL_REPO.
test-server: .venv-all/.ready
	.venv-all/bin/python -m pytest --server -m 'any_server and not embedded_only' $(TESTS)

lint: .venv/.lint-ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/.ready
	.venv/bin/python docs/generate.py

examples: .venv-all/.ready
	set -e; for example in examples/[a-z]*.py; do echo "== $$example"; .venv-all/bin/python $$example; done

# Also needs wrk. ONLY names groups, such as ONLY='linear wire'.
bench: .venv/.bench-ready .venv-mlserver/.ready .venv-kubernetes/.ready
	.venv/bin/python -m benchmarks $(ONLY)

clean:
	rm -rf .venv .venv-* build dist *.egg-info

# Giving the environment a pip of its own takes longer than all the rest, so that is only for a Python without one.
$(UV):
	$(PYTHON) -m venv --without-pip .venv-uv
	$(PYTHON) -m pip --python .venv-uv install -q uv 2>/dev/null || \
		{ $(PYTHON) -m venv .venv-uv && .venv-uv/bin/pip install -q uv; }

# $(call environment,WHAT TO INSTALL)
define environment
	$(UV) venv -q --allow-existing --python .venv-uv/bin/python $(@D)
	$(UV) pip install -q --python $(@D)/bin/python $(1)
	touch $@
endef

# The tests start hundreds of processes that import MLflow, and collecting garbage is a seventh of each import.
# Only pytest and its descendants have PYTEST_VERSION, so benchmarks and examples keep Python's default.
FEWER_COLLECTIONS := import gc, os; "PYTEST_VERSION" in os.environ and gc.set_threshold(50_000)
define test_environment
	$(call environment,$(1))
	cd $(@D)/lib/python*/site-packages && echo '$(FEWER_COLLECTIONS)' > fewer_collections.pth
endef

.venv/.ready: setup.py mlflow_triton/__init__.py | $(UV)
	$(call test_environment,-e '.[test]')

.venv/.lint-ready: .venv/.ready
	$(call environment,-e '.[lint]')

.venv-all/.ready: setup.py | $(UV)
	$(call test_environment,-e '.[test-all]')

.venv-demo/.ready: setup.py | $(UV)
	$(call environment,-e .)

.venv-flink/.ready: setup.py | $(UV)
	$(call environment,-e '.[flink]' hypothesis pytest pytest-timeout)

.venv-kubernetes/.ready:
	micromamba create -q -y -p $(abspath $(@D)) -c conda-forge kubernetes-helm kubernetes-server etcd bubblewrap
	touch $@

.venv/.bench-ready: .venv/.ready
	$(call environment,-e '.[bench]')

# The peers get our versions of the libraries that run the models.
# mlserver-xgboost comes without its requirements, since xgboost would overwrite xgboost-cpu.
MODEL_LIBRARIES := cloudpickle|lightgbm|mlflow|numpy|onnxruntime|scikit-learn|tokenizers|xgboost-cpu
.venv-mlserver/.ready: .venv/.bench-ready
	$(UV) venv -q --allow-existing --python .venv-uv/bin/python $(@D)
	$(UV) pip install -q --python $(@D)/bin/python --no-deps 'mlserver-xgboost==1.7.*'
	$(call environment,$(foreach name,mlserver mlserver-mlflow mlserver-sklearn mlserver-lightgbm,'$(name)==1.7.*') \
		httptools uvloop $$($(UV) pip freeze -q --python .venv/bin/python | grep -E '^($(MODEL_LIBRARIES))=='))

# pandas 2 cannot read the time zones of later versions of python-dateutil.
# MLflow 2 cannot end a trace with the latest versions of opentelemetry-sdk.
.venv-mlflow2/.ready: setup.py | $(UV)
	$(call test_environment,-e '.[test]' 'mlflow==2.22.*' 'sqlalchemy<2.1' 'pandas<3' 'python-dateutil<3' \
		'opentelemetry-sdk<1.40')
