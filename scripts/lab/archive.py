"""Debian's suites: which kernels each offers, and their packages."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import root
from .cache import LabError, Stage

BACKPORTS = f"{root.SUITE}-backports"


@dataclass(frozen=True)
class Offer:
    """One kernel that a Debian suite offers.

    `series` is its major and minor version, `release` is what `uname -r` prints, and `version` is
    the version of its packages.
    """

    series: str
    release: str
    version: str
    suite: str

    @property
    def has_rust(self) -> bool:
        return self.suite == BACKPORTS

    @property
    def binaries(self) -> list[str]:
        """The packages of the image, the modules and the headers."""
        if self.has_rust:
            parts = ["base", "binary-unsigned", "modules", "headers"]
            return [f"linux-{part}-{self.release}" for part in parts]
        return [f"linux-image-{self.release}-unsigned", f"linux-headers-{self.release}"]

    @property
    def build_inputs(self) -> list[str]:
        """The further packages for building modules. Rust's crate metadata needs the source."""
        if self.has_rust:
            return [f"linux-source-{self.series}"]
        abi = self.release.removesuffix("-amd64")
        return [f"linux-headers-{abi}-common", f"linux-kbuild-{abi if '+' in abi else self.series}"]

    @property
    def packages(self) -> list[str]:
        return [f"{name}={self.version}" for name in [*self.binaries, *self.build_inputs]]


class Archive:
    """Runs the host's apt on one suite, with the host's proxy but its own sources and state."""

    def __init__(self, stage: Stage, suite: str, architecture: str = "amd64") -> None:
        self._stage = stage
        self._suite = suite
        state = stage.path / "apt"
        (state / "lists/partial").mkdir(parents=True)
        (state / "none").mkdir()
        (state / "status").touch()
        (state / "sources.list").write_text(_source_line(suite, architecture))
        self._options = [
            f"-oDir::Etc::SourceList={state}/sources.list",
            f"-oDir::Etc::SourceParts={state}/none",
            f"-oDir::State::Lists={state}/lists",
            f"-oDir::State::Status={state}/status",
            f"-oDir::Cache={state}",
            f"-oAPT::Architecture={architecture}",
            "-oAPT::Sandbox::User=root",
            "-oAcquire::Retries=3",
        ]
        stage.run(["apt-get", *self._options, "--error-on=any", "update"])

    def offers(self) -> list[Offer]:
        """Returns the newest kernel of each series that has all its packages, newest first."""
        query = ["apt-cache", *self._options]
        names = subprocess.check_output([*query, "pkgnames", "linux-"], text=True).split()
        table = subprocess.check_output([*query, "madison", *names], text=True)
        rows = [[cell.strip() for cell in line.split("|")] for line in table.splitlines()]
        present = {f"{name}={version}" for name, version, _ in rows}
        found = []
        for name, version, _ in rows:
            if match := re.fullmatch(r"linux-headers-((\d+\.\d+)[.\d]*(\+deb|-)\d+-amd64)", name):
                offer = Offer(match[2], match[1], version, self._suite)
                if present.issuperset(offer.packages):
                    found.append(offer)
        found.sort(key=lambda offer: [int(n) for n in re.findall(r"\d+", offer.version)])
        return list({offer.series: offer for offer in found}.values())[::-1]

    def dependency(self, metapackage: str) -> str:
        """Returns the package that a metapackage stands for: its first dependency."""
        query = ["apt-cache", *self._options, "depends", metapackage]
        return subprocess.check_output(query, text=True).partition("Depends:")[2].split()[0]

    def download(self, packages: list[str], folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._stage.run(["apt-get", *self._options, "download", *packages], cwd=folder)


def _source_line(suite: str, architecture: str) -> str:
    sources = root.tree() / "etc/apt/sources.list"
    match = re.search(rf"^deb (?:\[.*\] )?(\S+) {root.SUITE} main", sources.read_text(), re.M)
    if not match:
        raise LabError(f"{sources} names no mirror for {root.SUITE}")
    keyring = root.tree() / "usr/share/keyrings/debian-archive-keyring.gpg"
    return f"deb [arch={architecture} signed-by={keyring}] {match[1]} {suite} main\n"
