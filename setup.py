"""Builds csrc with CMake and ninja. Where that fails, the package installs without it and runs on plain torch."""

import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def run(self) -> None:
        # CMake writes one module for each instruction set, all beside the baseline one.
        self.inplace = self.inplace or self.editable_mode
        output = Path(self.get_ext_fullpath(self.extensions[0].name)).parent.resolve()
        configure = [
            *("cmake", "-S", ROOT, "-B", self.build_temp, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"),
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            "--fresh",  # a cache would point into the last build's temporary environment
        ]
        try:
            subprocess.run(configure, check=True)
            subprocess.run(["cmake", "--build", self.build_temp], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"geoattack: the C++ kernels were not built, so plain torch will run ({error})", file=sys.stderr)


setup(
    ext_modules=[Extension("geoattack.kernels.native_ops._baseline", sources=[], optional=True)],
    cmdclass={"build_ext": CMakeBuild},
)
