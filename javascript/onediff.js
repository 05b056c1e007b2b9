// Keeps the OneDiff panel current while it can be seen, and passes its Delete buttons on to gradio.

var onediff = {
    entryToDelete: "",
    knownFolder: undefined,

    element(tab, name) {
        return gradioApp().getElementById(`${tab}_onediff_${name}`);
    },

    poll() {
        for (const tab of ["txt2img", "img2img"]) {
            if (!document.hidden && onediff.element(tab, "panel")?.offsetParent) {
                onediff.element(tab, "poll").click();
            }
        }
    },

    // Or "Apply settings" would write the old folder back.
    spreadFolder() {
        const shown = [...gradioApp().querySelectorAll("[data-onediff-folder]")].find((line) => line.offsetParent);
        const folder = shown?.dataset.onediffFolder;
        if (folder === undefined || folder === onediff.knownFolder) return;
        onediff.knownFolder = folder;
        const boxes = "#txt2img_onediff_folder, #img2img_onediff_folder, #setting_onediff_compiler_caches_path";
        for (const box of gradioApp().querySelectorAll(`:is(${boxes}) :is(input, textarea)`)) {
            if (box.value !== folder && box !== document.activeElement) {
                box.value = folder;
                updateInput(box);
            }
        }
    },

    onClick(event) {
        const button = event.target.closest("[data-onediff-delete]");
        if (button) {
            onediff.entryToDelete = button.dataset.onediffDelete;
            onediff.element(button.closest(".onediff-panel").id.split("_")[0], "delete").click();
        }
    },
};

onUiLoaded(() => {
    gradioApp().addEventListener("click", onediff.onClick);
    setInterval(onediff.poll, 1500);
});
onUiUpdate(onediff.spreadFolder);
