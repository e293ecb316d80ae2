"""Builds the CPU kernels with CMake and Ninja. Sources and flags are in CMakeLists.txt, metadata in pyproject.toml."""

import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    """Hands the one extension to CMake."""

    def build_extension(self, ext: Extension) -> None:
        definitions = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        flags = [f"-D{name}={value}" for name, value in definitions.items()]
        self.spawn(["cmake", "-S", str(Path(__file__).parent), "-B", self.build_temp, "-G", "Ninja", *flags])
        self.spawn(["cmake", "--build", self.build_temp])


# Optional: with no compiler the package still installs, and says at its first CPU call that it uses the reference.
setup(ext_modules=[Extension("statm_kernels._cpu", [], optional=True)], cmdclass={"build_ext": CMakeBuild})
