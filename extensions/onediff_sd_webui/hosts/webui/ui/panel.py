"""The accordion and its controls. `javascript/onediff.js` presses its hidden buttons."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import gradio
from modules import ui_components

from ....engines import private_compiler
from ....engines.registry import ENGINES
from ....modes.base import Mode
from ....modes.presets import SAME_PICTURE, among_the_modes
from ....modes.registry import MODES
from .. import infotext, settings
from ..choices import LORA_ROWS, NO_LORA, is_a_lora
from ..choices import read_controls as read_controls
from ..infotext import AS_IN_SETTINGS
from ..session import Session
from . import actions, presets

_JAVASCRIPT = "_js" if gradio.__version__.startswith("3.") else "js"
_QUIETLY: dict[str, Any] = {"queue": False, "show_progress": "hidden"}
_POLLED = (*actions.LIVE_VIEWS, *actions.MESSAGES)
_Field = tuple[Any, Callable[[dict[str, Any]], Any]]  # a control, and what reads its value from a pasted infotext


class Panel:
    def __init__(self, session: Session, is_img2img: bool) -> None:
        self._session = session
        self._tab = "img2img" if is_img2img else "txt2img"
        self._views: dict[str, Any] = {}
        self._changes: list[Any] = []  # events after which the views are out of date
        with (
            ui_components.InputAccordion(False, label="OneDiff", elem_id=self._id("on")) as self.tick,
            gradio.Column(elem_id=self._id("panel"), elem_classes=["onediff-panel"], min_width=0),
        ):
            self._view("presets", presets.view(self._id("preset")))
            self._add_status()
            with self._section("LoRA hot-swap", "loras"):
                loras = self._add_loras()
            with self._section("Cache folder", "cache"):
                self._add_folder()
            with self._section("Advanced", "advanced"):
                switches, modes = self._add_engines(), self._add_modes()
                self._heading("What ran")
                self._view("details")
                self._add_entries()
                self._add_doctor()
            self._add_polling([switches[0][0], *(name for name, _ in loras[::2])])
        self.infotext_fields: list[_Field] = [*switches, *loras, *modes]
        self.controls = [control for control, _ in self.infotext_fields]  # in the order that `read_controls` expects

    def _id(self, name: str) -> str:
        return f"{self._tab}_onediff_{name}"

    def _view(self, name: str, content: str = "") -> Any:
        self._views[name] = gradio.HTML(content, elem_id=self._id(name), elem_classes=["onediff-view"])
        return self._views[name]

    def _section(self, title: str, name: str) -> Any:
        return gradio.Accordion(title, open=False, elem_id=self._id(name), elem_classes=["onediff-section"])

    def _heading(self, text: str) -> None:
        gradio.HTML(f"<h4>{text}</h4>", elem_classes=["onediff-view"])

    def _button(self, text: str, name: str, **how: Any) -> Any:
        return _unsaved(gradio.Button(text, size="sm", elem_id=self._id(name), elem_classes=["onediff-button"], **how))

    def _add_status(self) -> None:
        with gradio.Row(elem_classes=["onediff-line"]):
            self._view("status")
            measure = self._button("Measure my speed-up", "measure")
        measure.click(None, **{_JAVASCRIPT: f"() => onediff.measure('{self._tab}')"})
        self.measure_token = _unsaved(gradio.Textbox("", visible=False, elem_id=self._id("measure_token")))
        gradio.HTML('<p class="onediff-error" hidden></p>', elem_id=self._id("refusal"), elem_classes=["onediff-view"])
        self._view("measurement")

    def _add_engines(self) -> list[_Field]:
        enabled = gradio.Checkbox(True, label="Compile", elem_id=self._id("enabled"))
        engines = [AS_IN_SETTINGS, *ENGINES.choices]
        engine = gradio.Radio(engines, value=AS_IN_SETTINGS, label="Engine", elem_id=self._id("engine"))
        self._view("engines")
        return [(enabled, infotext.pasted_enabled), (engine, infotext.pasted_engine)]

    def _add_modes(self) -> list[_Field]:
        modes: list[_Field] = [(self._mode(x), _reader(infotext.pasted_level, mode=x)) for x in MODES.values()]
        preset = gradio.Textbox(SAME_PICTURE, label="Preset", visible=False, elem_id=self._id("chosen_preset"))
        return among_the_modes(modes, (preset, infotext.pasted_preset))

    def _mode(self, mode: Mode) -> Any:
        usual = {"value": mode.levels[0], "label": f"{mode.title} (approximate)", "elem_id": self._id(mode.name)}
        return gradio.Checkbox(**usual) if mode.is_switch else gradio.Radio(list(mode.levels), **usual)

    def _add_loras(self) -> list[_Field]:
        choices = [NO_LORA, *self._session.host.available_loras()]
        rows, fields = [], list[_Field]()
        for row in range(LORA_ROWS):
            with gradio.Row(visible=row == 0, elem_classes=["onediff-row"]) as layout:
                name = gradio.Dropdown(choices, value=NO_LORA, label=f"LoRA {row + 1}", elem_id=self._id(f"lora_{row}"))
                strength = gradio.Slider(-2, 2, 1.0, step=0.05, label="Strength", elem_id=self._id(f"strength_{row}"))
            rows.append(layout)
            fields.append((_unsaved(name), _reader(_pasted_name, row=row)))
            fields.append((_unsaved(strength), _reader(_pasted_strength, row=row)))
        names = [name for name, _ in fields[::2]]
        for name in names:
            name.change(_rows_in_use_and_one_more, names, rows, **_QUIETLY)
        with gradio.Row(elem_classes=["onediff-line"]):
            self._view("lora_status")
            self._button("Find new LoRAs", "rescan").click(self._rescan, None, names, **_QUIETLY)
        return fields

    def _add_folder(self) -> None:
        hidden = settings.folder_is_hidden()
        with gradio.Row(visible=not hidden, elem_classes=["onediff-line", "onediff-folder"]):
            typed, hint = "" if hidden else settings.typed_folder(), "blank = the default"
            folder = _unsaved(
                gradio.Textbox(typed, label="Folder", placeholder=hint, max_lines=1, elem_id=self._id("folder"))
            )
            save = self._button("Save folder", "save_folder")
        with gradio.Row(elem_classes=["onediff-line"]):
            self._view("folder_status")
            clear = self._button("Clear the cache", "clear")
        outcome = self._view("outcome")
        self._changes += [
            event(actions.save_folder, folder, outcome, **_QUIETLY) for event in (save.click, folder.submit)
        ]
        self._changes.append(
            clear.click(lambda: actions.delete(self._session, None), None, outcome, show_progress="hidden")
        )

    def _add_entries(self) -> None:
        self._heading("In the cache")
        self._view("entries")
        deleting = self._button("delete", "delete", visible=False).click(
            lambda chosen: actions.delete(self._session, str(chosen)),
            _unsaved(gradio.Textbox(visible=False)),
            self._view("deleted"),
            show_progress="hidden",
            **{_JAVASCRIPT: "() => onediff.entryToDelete"},
        )
        self._changes.append(deleting)

    def _add_doctor(self) -> None:
        session = self._session

        def examine() -> Any:
            session.doctor.start(actions.examine(session))
            return gradio.update(value="Check again")

        with gradio.Row(elem_classes=["onediff-line"]):
            self._heading("Doctor")
            button = self._button("Check this install", "examine")
            install = self._button("Install a compiler", "install_compiler", visible=private_compiler.is_offered())
        self._view("installed")
        self._view("report")
        self._changes += [
            install.click(lambda: session.compiler_install.start(actions.install_compiler()), **_QUIETLY),
            button.click(examine, None, button, **_QUIETLY),
            self._button("stop", "stop", visible=False).click(lambda: session.doctor.stop.set(), **_QUIETLY),
        ]

    def _add_polling(self, read: list[Any]) -> None:
        digests = _unsaved(gradio.Textbox("", visible=False))
        page = _unsaved(gradio.Textbox("", visible=False, elem_id=self._id("page")))
        poll = (self._poll, [digests, page, *read], [digests, *(self._views[name] for name in _POLLED)])
        self._button("poll", "poll", visible=False).click(*poll, **_QUIETLY)
        for event in self._changes:
            event.then(*poll, **_QUIETLY)

    def _poll(self, digests: str, page: str, compiles: bool, *lora_rows: Any) -> list[Any]:
        """Sends only what the page lacks, so that a selection or a scrolled table stays as it is."""
        known = dict(zip(_POLLED, (digests or "").split(","), strict=False))
        shown = actions.live_views(self._session, compiles, lora_rows, page)
        now = {**known, **{name: str(zlib.crc32(view.encode())) for name, view in shown.items()}}
        known = {**{name: now[name] for name in actions.MESSAGES}, **known}  # a first poll wipes no message
        news = [shown[name] if now.get(name) != known.get(name) else gradio.update() for name in _POLLED]
        return [",".join(now.get(name, "") for name in _POLLED), *news]

    def _rescan(self) -> list[Any]:
        choices = [NO_LORA, *self._session.host.available_loras(rescan=True)]
        return [gradio.update(choices=choices) for _ in range(LORA_ROWS)]


@functools.cache
def _reader(read: Callable[..., Any], **given: Any) -> Callable[[dict[str, Any]], Any]:
    """The same for both tabs, since Send to img2img pairs their controls by it."""
    return functools.partial(read, **given)


def _unsaved(control: Any) -> Any:
    control.do_not_save_to_config = True
    return control


def _rows_in_use_and_one_more(*names: Any) -> list[Any]:
    return [gradio.update(visible=row == 0 or any(map(is_a_lora, names[row - 1 :]))) for row in range(LORA_ROWS)]


def _pasted_name(params: dict[str, Any], row: int) -> str:
    pick = infotext.pasted_pick(params, row)
    return NO_LORA if pick is None else pick.name


def _pasted_strength(params: dict[str, Any], row: int) -> float:
    pick = infotext.pasted_pick(params, row)
    return 1.0 if pick is None else pick.strength
