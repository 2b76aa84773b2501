PYTHON ?= python3
UV := .venv-uv/bin/uv
TESTS ?=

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

.PHONY: demo test test-long lint examples bench test-mlflow2 test-engines test-server test-installs clean

demo: .venv-demo/.ready
	.venv-demo/bin/python examples/sklearn_pipeline.py

test: .venv/.ready
	.venv/bin/python -m pytest -n 3 --dist loadgroup --no-loadscope-reorder -m 'not extended' $(TESTS)

test-long: .venv/.ready
	.venv/bin/python -m pytest -n 3 --dist loadgroup -m extended

lint: .venv/.ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

examples: .venv/.ready
	set -e; for example in examples/[a-z]*.py; do echo "== $$example"; .venv/bin/python $$example; done

bench: .venv/.ready .venv-mlserver/.ready
	.venv/bin/python -m benchmarks $(ONLY)

test-mlflow2: .venv-mlflow2/.ready
	.venv-mlflow2/bin/python -m pytest -n 3 --dist loadgroup -m core $$(grep -l mark.core tests/test_*.py)

# Against the server at TRITON_URL, whose empty repository is the folder TRITON_MODEL_REPO.
test-server: .venv/.ready
	.venv/bin/python -m pytest --server -k 'not embedded and not too_new' \
		$(patsubst %,tests/test_%.py,onnx bundles compile native_backends drop_in)

test-engines: .venv/.ready .venv-flink/.ready
	.venv/bin/python -m pytest tests/engines/spark.py
	.venv/bin/python -m pytest tests/engines/spark_connect.py
	.venv-flink/bin/python -m pytest tests/engines/flink.py

test-installs: .venv/.ready
	bash .ci/installs

clean:
	rm -rf .venv .venv-* build dist *.egg-info

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install -q uv

# $(call environment,WHAT TO INSTALL)
define environment
	$(UV) venv -q --allow-existing --python .venv-uv/bin/python $(@D)
	$(UV) pip install -q --python $(@D)/bin/python $(1)
	touch $@
endef

.venv/.ready: setup.py | $(UV)
	$(call environment,-e '.[test]')

.venv-demo/.ready: setup.py | $(UV)
	$(call environment,-e .)

.venv-flink/.ready: setup.py | $(UV)
	$(call environment,-e '.[flink]' hypothesis pytest pytest-timeout)

.venv-mlserver/.ready: .venv/.ready
	$(call environment,'mlserver==1.7.*' 'mlserver-mlflow==1.7.*' $$($(UV) pip freeze -q --python .venv/bin/python | grep -E '^(mlflow|scikit-learn|xgboost-cpu)=='))

.venv-mlflow2/.ready: setup.py | $(UV)
	$(call environment,-e . 'mlflow==2.22.*' 'sqlalchemy<2.1' 'pandas<3' hypothesis onnxruntime Pillow pytest pytest-timeout pytest-xdist skl2onnx trustme)
