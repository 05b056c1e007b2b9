"""What most users do, on the path that is tuned for it: a full-size SD1.5 with the engine left at `auto`."""

import pytest

pytestmark = [pytest.mark.host, pytest.mark.native]
SIZE = {"width": 256, "height": 256}


def test_auto_runs_on_native_swaps_a_lora_and_hits_the_cache_after_a_restart(launch):
    with launch("--nowebui", full_size=True, settings={"onediff_compiler_backend": "auto"}) as webui:
        jobs = [{**SIZE, "mode": mode} for mode in ("txt2img", "img2img")]
        firsts = [webui.compiled(**job) for job in jobs]
        for first, job in zip(firsts, jobs, strict=True):
            first.assert_same_as(webui.eager(**job), "native")
            assert first.counted["compiles"] > 0  # img2img adds the VAE's encoder

        for first, job, lora in zip(firsts, jobs, ("A:0.8", "B:1"), strict=True):  # from none to one, then to another
            swapped = webui.compare(**job, prompt=f"a lighthouse <lora:full-size-{lora}>", engine="native")
            assert swapped.counted["compiles"] == 0 and swapped.latent_error(first) > 1e-3
        without = webui.compiled(**jobs[0])
        assert (without.engine, without.counted["compiles"], without.pixel_error(firsts[0])) == ("native", 0, 0)

        webui.restart("--nowebui")
        for first, job in zip(firsts, jobs, strict=True):
            again = webui.compiled(**job)
            assert (again.engine, again.counted["compiles"], again.pixel_error(first)) == ("native", 0, 0)
            assert again.counted["cache_hits"] > 0 and again.counted["extra_calls"] == 0
