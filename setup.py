"""Builds the optional C module. Without a compiler the install goes on, and kvtier uses its Python loops."""

from glob import glob

from setuptools import Extension, setup

native = Extension(
    "kvtier._native",
    sources=sorted(glob("native/*.c")),
    depends=["native/native.h"],
    extra_compile_args=["-O2", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
