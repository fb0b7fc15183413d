"""Builds the optional C module. Without a compiler the install goes on, and kvtier uses its Python loops."""

from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildExt(build_ext):
    def get_ext_filename(self, fullname):
        """Python 3.15 would put its platform in the name, and earlier versions would not find the file."""
        return fullname.replace(".", "/") + ".abi3.so"


native = Extension(
    "kvtier._native",
    sources=sorted(glob("native/*.c")),
    depends=sorted(glob("native/*.h")),
    extra_compile_args=["-O2", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[native], cmdclass={"build_ext": BuildExt}, options={"bdist_wheel": {"py_limited_api": "cp311"}})
