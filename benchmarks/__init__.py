"""`make bench`: each figure is a ratio beside a peer, from one interleaved run."""

import os
import sys
from pathlib import Path

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(AWS_ACCESS_KEY_ID="testing", AWS_SECRET_ACCESS_KEY="testing", AWS_DEFAULT_REGION="us-east-1")
os.environ["TQDM_DISABLE"] = "1"  # progress bars would bury the figures
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))  # the tests' servers and models
