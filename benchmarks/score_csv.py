"""The baseline for `transform`: python -m benchmarks.score_csv PICKLE INPUT OUTPUT"""

import pickle
import sys
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv


def score(model: Any, source: Path, target: Path) -> None:
    frame = pyarrow.csv.read_csv(source).to_pandas()
    pyarrow.csv.write_csv(pa.table({"prediction": model.predict(frame)}), target)


if __name__ == "__main__":
    model_file, source, target = map(Path, sys.argv[1:])
    score(pickle.loads(model_file.read_bytes()), source, target)
