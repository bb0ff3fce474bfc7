"""Build the package from the requirements in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser(interpolation=None)
parser.read_string(Path("settings.ini").read_text(encoding="utf-8"))
settings = parser["DEFAULT"]


def listed(key: str) -> list[str]:
    return settings[key].strip().splitlines()


setup(
    packages=find_packages(include=["blurr_mp", "blurr_mp.*"]),
    package_data={"blurr_mp": ["py.typed"]},
    license_expression=settings["license"],
    install_requires=listed("requirements"),
    extras_require={extra: listed(f"{extra}_requirements") for extra in ("peft", "quantized", "metrics", "dev")},
)
