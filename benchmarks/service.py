"""The second baseline: what one would write by hand. It checks nothing, and answers with an array's bytes."""

import os
import pickle
from pathlib import Path

import numpy as np
from fastapi import FastAPI, Request, Response

app = FastAPI()
model = pickle.loads(Path(os.environ["MODEL"]).read_bytes())


@app.post("/numbers")
async def numbers(request: Request) -> Response:
    rows = np.frombuffer(await request.body()).reshape(-1, 30)
    return Response(model.predict(rows).tobytes())


@app.post("/text")
async def text(request: Request) -> Response:
    sentences = (await request.body()).decode().splitlines()
    return Response(model.predict(sentences).tobytes())
