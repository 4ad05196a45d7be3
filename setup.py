"""Installs the top-level `callbacks/` folder as `mindformers_ckpt.callbacks`. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

callbacks = ["mindformers_ckpt.callbacks"] + [
    f"mindformers_ckpt.callbacks.{name}" for name in find_packages("callbacks")
]

setup(
    packages=find_packages(include=["mindformers_ckpt", "mindformers_ckpt.*"]) + callbacks,
    package_dir={"mindformers_ckpt": "mindformers_ckpt", "mindformers_ckpt.callbacks": "callbacks"},
    package_data={"": ["py.typed", "*.pyi", "*.yaml"]},
)
