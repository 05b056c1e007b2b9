"""What is compiled and how fast it runs, as plain data. It takes no lock, so it answers in the middle of a job."""

from typing import Any

from .session import Session


def status(session: Session) -> dict[str, Any]:
    active = session.host.active_loras()
    return {
        **session.parts.status(),
        "summary": session.summary(),
        "job_notices": list(session.notices),
        "loras": {
            "active": [{"name": name, "strength": strength} for name, strength in active],
            "misfits": session.host.misfits(name for name, _ in active),
            "last_swap_seconds": session.swaps.last_seconds,
            "recompiles": session.swaps.recompiles,
        },
    }
