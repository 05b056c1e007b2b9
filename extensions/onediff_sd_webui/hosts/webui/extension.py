"""Registers the extension with the WebUI."""

from modules import script_callbacks

from . import infotext, settings
from .api import routes
from .api.prebuild import Prebuilder
from .choices import LORA_ROWS
from .forks.registry import running_fork
from .session import Session
from .ui.script_classes import script_classes


def load() -> tuple[type, type, type]:
    """Returns the Script classes. Reload UI clears all callbacks and calls this again."""
    host = running_fork()
    session = Session(host)
    prebuilder = Prebuilder(session)
    script_callbacks.on_ui_settings(settings.register)
    script_callbacks.on_app_started(lambda _demo, app: routes.register(app, session, prebuilder))
    script_callbacks.on_infotext_pasted(
        lambda _text, params: infotext.prepare_paste(params, host.available_loras(), LORA_ROWS)
    )
    script_callbacks.on_model_loaded(session.on_model_loaded)
    script_callbacks.on_cfg_denoiser(session.before_step)
    script_callbacks.on_cfg_after_cfg(session.after_step)
    script_callbacks.on_script_unloaded(session.close)
    script_callbacks.on_script_unloaded(prebuilder.close)
    return script_classes(session)
