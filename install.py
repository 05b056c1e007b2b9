"""Run by the WebUI at every launch. Adds what is missing from requirements.txt, and changes nothing that is there."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

try:
    from packaging.requirements import Requirement
except ImportError:  # a first launch, before the WebUI has installed its own requirements
    from pip._vendor.packaging.requirements import Requirement  # type: ignore[assignment]


def installed_versions() -> dict[str, str]:
    names = {distribution.metadata["Name"] for distribution in metadata.distributions()}
    versions = {}
    for name in filter(None, names):
        try:
            Requirement(f"{name}=={metadata.version(name)}")
        except (ValueError, metadata.PackageNotFoundError):
            continue  # the remains of an interrupted install, which pip would not accept as a pin
        versions[name] = metadata.version(name)
    return versions


def missing_requirements(listing: Path) -> list[str]:
    missing = []
    for line in listing.read_text(encoding="utf-8-sig").splitlines():
        text = line.partition("#")[0].strip()
        if not text:
            continue
        requirement = Requirement(text)
        if requirement.marker and not requirement.marker.evaluate():
            continue
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            if requirement.name != "torch":  # only the WebUI knows which build suits the card
                missing.append(text)
            continue
        if not requirement.specifier.contains(version, prereleases=True):
            print(f"OneDiff needs {requirement}, but the WebUI has {version}. It was left as it is.")
    return missing


def main() -> int:
    missing = missing_requirements(Path(__file__).with_name("requirements.txt"))
    if not missing:
        return 0
    print(f"OneDiff: installing {', '.join(missing)}")
    with tempfile.TemporaryDirectory() as folder:
        pins = Path(folder, "pins.txt")
        pins.write_text("".join(f"{name}=={version}\n" for name, version in installed_versions().items()))
        status = subprocess.call([sys.executable, "-m", "pip", "install", "--constraint", str(pins), *missing])
    if status:
        print(f"OneDiff could not install {', '.join(missing)}; see pip's message. No other package was changed.")
    return status


if __name__ == "__main__":
    sys.exit(main())
