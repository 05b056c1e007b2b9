// Keeps the OneDiff panel current while it can be seen, and passes clicks on its plain HTML on to gradio.

var onediff = {
    tabs: ["txt2img", "img2img"],
    entryToDelete: "",
    knownFolder: undefined,
    page: crypto.getRandomValues(new Uint32Array(4)).join("-"), // only this page is shown what it measured

    element(tab, name) {
        return gradioApp().getElementById(`${tab}_onediff_${name}`);
    },

    tabOf(element) {
        return element.closest(".onediff-panel").id.split("_")[0];
    },

    script(tab) {
        return gradioApp().querySelector(`#tab_${tab} #script_list input`)?.value;
    },

    type(box, text) {
        box.value = text;
        updateInput(box);
    },

    poll() {
        for (const tab of onediff.tabs) {
            if (!document.hidden && onediff.element(tab, "panel")?.offsetParent) {
                onediff.element(tab, "poll").click();
            }
        }
    },

    // The dropdown and Always on overrule the tick, so it must not look unticked meanwhile.
    showWhatTurnsItOn(tab) {
        const accordion = onediff.element(tab, "on");
        const tick = accordion.visibleCheckbox;
        const isChosen = onediff.script(tab) === "OneDiff";
        const cause = isChosen ? "The Script dropdown" : opts.onediff_always_on ? "Always on, in Settings," : "";
        if (cause && !tick.disabled) {
            tick.dispatchEvent(new Event("click")); // the WebUI then stops ticking it whenever it opens
        }
        if (cause || tick.disabled) {
            tick.checked = Boolean(cause) || onediff.element(tab, "on-checkbox").querySelector("input").checked;
            tick.disabled = Boolean(cause);
            tick.title = cause && `${cause} keeps OneDiff on`;
        }
        if (isChosen && !accordion.wasChosen) accordion.onChecked(true);
        accordion.wasChosen = isChosen;
    },

    // For each mode: its inputs, and the position of a preset's level among them. A switch has one input.
    modesOf(preset) {
        return Object.entries(JSON.parse(preset.dataset.onediffLevels)).map(([name, position]) => {
            const inputs = onediff.element(onediff.tabOf(preset), name).querySelectorAll("input");
            const input = inputs.length > 1 ? inputs[position] : inputs[0];
            return {input, isSet: input.checked === (inputs.length > 1 || position > 0)};
        });
    },

    // A preset can mean more than its modes, so the same modes picked one by one are not it.
    chosenPreset(tab) {
        return onediff.element(tab, "chosen_preset").querySelector("input, textarea");
    },

    showPreset(tab) {
        const view = onediff.element(tab, "presets");
        const presets = [...view.querySelectorAll("[data-onediff-levels]")];
        for (const preset of presets) {
            const isChosen = preset === presets[0] || preset.value === onediff.chosenPreset(tab).value;
            preset.checked = isChosen && onediff.modesOf(preset).every((mode) => mode.isSet);
        }
        view.querySelector(".onediff-own-mix").hidden = presets.some((preset) => preset.checked);
    },

    noteEngines(tab) {
        const notes = onediff.element(tab, "engines").querySelector("[data-onediff-notes]")?.dataset.onediffNotes;
        const labels = onediff.element(tab, "engine").querySelectorAll("label");
        JSON.parse(notes ?? "[]").forEach((note, position) => (labels[position].dataset.onediffNote = note));
    },

    // Or "Apply settings" would write the old folder back.
    spreadFolder() {
        const shown = [...gradioApp().querySelectorAll("[data-onediff-folder]")].find((line) => line.offsetParent);
        const folder = shown?.dataset.onediffFolder;
        if (folder === undefined || folder === onediff.knownFolder) return;
        onediff.knownFolder = folder;
        const boxes = "#txt2img_onediff_folder, #img2img_onediff_folder, #setting_onediff_compiler_caches_path";
        for (const box of gradioApp().querySelectorAll(`:is(${boxes}) :is(input, textarea)`)) {
            if (box.value !== folder && box !== document.activeElement) onediff.type(box, folder);
        }
    },

    refresh() {
        for (const tab of onediff.tabs.filter((each) => onediff.element(each, "on")?.visibleCheckbox)) {
            onediff.showWhatTurnsItOn(tab);
            onediff.showPreset(tab);
            onediff.noteEngines(tab);
            const refusal = onediff.element(tab, "refusal").querySelector("p");
            if (refusal.textContent !== onediff.whyNoMeasurement(tab)) refusal.hidden = true;
        }
        onediff.spreadFolder();
    },

    whyNoMeasurement(tab) {
        const scripts = ["None", "OneDiff", localization.None];
        if (!scripts.includes(onediff.script(tab))) return "To measure, set the Script dropdown to None.";
        if (tab === "img2img" && gradioApp().getElementById("img2img_batch_tab")?.offsetParent) {
            return "To measure, leave the Batch tab.";
        }
        return gradioApp().getElementById(`${tab}_interrupt`).offsetParent ? "To measure, let this job finish." : "";
    },

    // As a press of Generate, so that every setting counts, and the WebUI's progress bar and Interrupt work.
    measure(tab) {
        const refusal = onediff.element(tab, "refusal").querySelector("p");
        refusal.textContent = onediff.whyNoMeasurement(tab);
        refusal.hidden = !refusal.textContent;
        if (refusal.hidden) {
            const token = onediff.element(tab, "measure_token").querySelector("input, textarea");
            onediff.type(onediff.element(tab, "page").querySelector("input, textarea"), onediff.page);
            onediff.type(token, `${onediff.page} ${Date.now()}`);
            setTimeout(() => gradioApp().getElementById(`${tab}_generate`).click(), 100);
            setTimeout(() => onediff.type(token, ""), 5000);
        }
        return [];
    },

    // After the WebUI's own copy has arrived.
    tickSoon(tab) {
        const tick = onediff.element(tab, "on").visibleCheckbox;
        setTimeout(() => tick.checked || tick.click(), 1500);
    },

    // navigator.clipboard is missing when the WebUI is reached over a home network.
    copy(button) {
        const fill = (event) => {
            event.clipboardData.setData("text/plain", button.dataset.onediffCopy);
            event.preventDefault();
        };
        document.addEventListener("copy", fill, {once: true});
        if (document.execCommand("copy")) button.textContent = "Copied.";
    },

    onClick({target}) {
        if (target.dataset.onediffDelete) {
            onediff.entryToDelete = target.dataset.onediffDelete;
            onediff.element(onediff.tabOf(target), "delete").click();
        } else if (/^txt2img_send_to_(img2img|inpaint)$/.test(target.id) && onediff.script("txt2img") === "OneDiff") {
            // The WebUI copies the tick, but not the dropdown that stood in for it.
            const tick = onediff.element("txt2img", "on-checkbox").querySelector("input");
            if (!tick.checked) onediff.tickSoon("img2img");
        } else if (target.dataset.onediffPress) {
            onediff.element(onediff.tabOf(target), target.dataset.onediffPress).click();
        } else if (target.dataset.onediffCopy) {
            onediff.copy(target);
        } else if (target.dataset.onediffLevels) {
            onediff.type(onediff.chosenPreset(onediff.tabOf(target)), target.value);
            for (const mode of onediff.modesOf(target).filter((each) => !each.isSet)) mode.input.click();
        }
    },
};

onUiLoaded(() => {
    gradioApp().addEventListener("click", onediff.onClick);
    setInterval(onediff.poll, 1500);
    setInterval(onediff.refresh, 300); // a paste changes the controls' values, and fires no event
});
