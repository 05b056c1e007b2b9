"""The routes under /onediff/v1/. The WebUI protects only its own, so these repeat its rules."""

import dataclasses
import secrets
from typing import Any

from fastapi import Depends, FastAPI, HTTPException
from fastapi.security import HTTPBasic, HTTPBasicCredentials
from modules import shared

from ..runtime.reporting import stats

_CREDENTIALS = Depends(HTTPBasic())


def register(_demo: Any, app: FastAPI) -> None:
    if shared.cmd_opts.api or shared.cmd_opts.nowebui:
        dependencies = [Depends(_check_password)] if shared.cmd_opts.api_auth else []
        app.add_api_route("/onediff/v1/status", _status, methods=["GET"], dependencies=dependencies)


def _status() -> dict[str, Any]:
    return dataclasses.asdict(stats())


def _check_password(credentials: HTTPBasicCredentials = _CREDENTIALS) -> None:
    given = f"{credentials.username}:{credentials.password}".encode()
    if not any(secrets.compare_digest(given, pair.encode()) for pair in shared.cmd_opts.api_auth.split(",")):
        raise HTTPException(401, "Incorrect username or password", {"WWW-Authenticate": "Basic"})
