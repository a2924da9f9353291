"""Prints the lower bounds of pyproject.toml as pins, for `make test-lowest`."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [one for extra in project["optional-dependencies"].values() for one in extra]
for requirement in [*project["dependencies"], *extras]:
    if ">=" in requirement and not requirement.startswith("torch"):
        requirement = requirement.partition(",<")[0]
        # A bound such as 2 or 2.1 stands for that series, whose very first release may be missing.
        print(requirement.replace(">=", "==") + [".0.*", ".*", ""][requirement.count(".")])
print("langgraph-prebuilt==1.0.7")  # later ones claim to fit the oldest LangGraph, and do not
