"""Pick a visitor's front page over HTTP, with any number of workers that share one bandit.

    uvicorn examples.service:app --host 127.0.0.1 --port 8000 --workers 2

It needs `pip install fastapi uvicorn`. The variable STORE names a SQLite file or a PostgreSQL URL.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from torchbandits import Bandit, StoreError, UnknownError

SECTIONS = ["news", "sport", "music"]
STATUSES = {UnknownError: 404, ValueError: 422, StoreError: 503}


class Visit(BaseModel):
    device: str
    hour: int


class Reward(BaseModel):
    id: str
    reward: float


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    """Runs in each worker. A page that gets no click in ten minutes has earned 0."""
    store = os.environ.get("STORE", "service.db")
    with Bandit(SECTIONS, floor=0.05, expire_after=600, expired_reward=0, store=store) as bandit:
        app.state.bandit = bandit
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/choose")
def choose(visit: Visit) -> dict[str, str | int]:
    decision = app.state.bandit.choose(visit.model_dump())
    return {"id": decision.id, "section": decision.arm, "worker": os.getpid()}


@app.post("/learn")
def learn(reward: Reward) -> dict[str, int]:
    app.state.bandit.learn(reward.id, reward.reward)
    return {"worker": os.getpid()}


@app.get("/status")
def status() -> dict[str, object]:
    bandit = app.state.bandit
    return bandit.status() | {"weights": bandit.weights(), "worker": os.getpid()}


def refuse(request: Request, error: Exception) -> JSONResponse:
    code = next(code for kind, code in STATUSES.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error)}, code)


for kind in STATUSES:
    app.add_exception_handler(kind, refuse)
