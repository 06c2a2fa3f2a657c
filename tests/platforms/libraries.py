"""Compile the smoke test's models for another platform.

    python -m tests.platforms.libraries TRIPLE FOLDER

Each folder also gets its example as a program, and `cases.npz` with the numpy engine's outputs.
`use_libraries.py` runs them there.
"""

import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np

import graphrun
from graphrun.library.toolchain import Platform, Toolchain
from tests.platforms.smoke import MODELS, made_model


def main(triple, parent):
    rng, target = np.random.default_rng(0), Platform.parse(triple)
    warnings.filterwarnings("ignore", ".*cannot be run here")
    for name, (text, weights, shapes) in MODELS.items():
        name, model = name.replace(" ", "_"), made_model(text, weights, rng)
        graphrun.compile(model, folder := Path(parent, name), target=triple)
        program = "example.exe" if target.system == "windows" else "example"
        linking = [f"{name}.lib"] if target.system == "windows" else ["-L.", f"-l{name}"]
        linking += ["-Wl,-rpath,$ORIGIN"] * (target.system == "linux")
        command = [*Toolchain(target).command, "example.c", *linking, "-o", program]
        subprocess.run(command, cwd=folder, check=True)
        reference, cases = graphrun.load(model, engine="numpy"), {}
        for at, shape in enumerate(shapes):
            feeds = {"x": rng.standard_normal(shape, np.float32)}
            cases |= {f"{at} {key}": x for key, x in (feeds | reference.run(feeds)).items()}
        np.savez(folder / "cases.npz", **cases)
        print(f"  compiled {name} for {target}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
