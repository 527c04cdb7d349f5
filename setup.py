"""Package metadata, and the two files that setuptools has no declarative place for."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

EXTRAS = {
    "ctranslate2": ["ctranslate2>=4.8.2"],
    "hf": ["transformers>=5.6.2"],
    "parquet": ["pyarrow>=17"],
    "plot": ["matplotlib>=3.9"],
    "xlsx": ["openpyxl>=3.1"],
}
ALL_EXTRAS = [requirement for extra in EXTRAS.values() for requirement in extra]


class BuildWithHookAndRecipes(build_py):
    """Puts the start-up hook at the top of site-packages and the recipes inside the CLI package."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            # An editable wheel ignores build_lib, but keeps what is written to install_lib.
            top = Path(self.get_finalized_command("install").install_lib)  # type: ignore[attr-defined]
        else:
            top = Path(self.build_lib)
            self.copy_tree("recipes", str(top / "fsdp_mt_cli" / "recipes"))
        self.copy_file("fsdp_mt.pth", str(top / "fsdp_mt.pth"))


setup(
    name="fsdp-mt",
    version="0.1.0",
    description="Multilingual translation in fairseq, with FSDP, recomputation and offloaded Adam",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10,<3.13",
    packages=find_packages(include=["_fsdp_mt_hook", "fairseq_plugins*", "fsdp_mt*"]),
    package_data={"fairseq_plugins": ["py.typed", "fsdp-mt.marker"], "fsdp_mt": ["py.typed"]},
    install_requires=[
        "babel>=2.14",
        "backports.zstd>=1.0",
        "fairscale==0.4.13",
        "fairseq==0.12.2",
        "ijson>=3.3",
        "lxml>=5",
        "numpy>=2.0",
        "packaging>=23",
        "protobuf>=4.25",
        "py3langid>=0.4",
        "sacrebleu>=2.4",
        "sentencepiece>=0.2",
        "sentencex>=1.0.32",
        "tabulate>=0.9",
        "tensorboardX>=2.6.4",
        "torch>=2.11,<2.17",
        "tqdm>=4.66",
    ],
    extras_require={
        **EXTRAS,
        "all": ALL_EXTRAS,
        "dev": [
            *ALL_EXTRAS,
            "import-linter",
            "lightning",
            "markdown-it-py",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
            "setuptools>=70.1",
            "types-PyYAML",
            "uv",
        ],
    },
    entry_points={"console_scripts": ["fsdp-mt = fsdp_mt_cli.main:main"]},
    cmdclass={"build_py": BuildWithHookAndRecipes},
)
