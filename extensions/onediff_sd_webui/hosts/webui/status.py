"""What is compiled and how fast it runs, as plain data. It takes no lock, so it answers in the middle of a job."""

from typing import Any

from .session import Session


def status(session: Session) -> dict[str, Any]:
    return {
        **session.parts.status(),
        "job_notices": list(session.notices),
        "loras": {
            "active": [{"name": name, "strength": strength} for name, strength in session.host.active_loras()],
            "last_swap_seconds": session.swaps.last_seconds,
            "recompiles": session.swaps.recompiles,
        },
    }
