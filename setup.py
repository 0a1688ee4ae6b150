from pathlib import Path

from setuptools import find_packages, setup

# tasks/ and configs/ lie at the top of the checkout, and are installed inside the package.
NESTED = ["tasks", "configs", "configs.objectives", "configs.t5x", "configs.vocabularies"]

setup(
    name="seqio-vocabs",
    version="0.4.0",
    description="Any tokenizer as a SeqIO vocabulary, with exactly its ids, fast in tf.data",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["seqio_vocabs*"]) + [f"seqio_vocabs.{name}" for name in NESTED],
    package_dir={"seqio_vocabs": "seqio_vocabs", "seqio_vocabs.tasks": "tasks", "seqio_vocabs.configs": "configs"},
    package_data={"": ["py.typed", "*.gin", "*.html", "data/*.jsonl", "data/*.model"]},
    install_requires=[
        "absl-py",
        "backports.zstd; python_version < '3.14'",
        "cloudpickle",
        "duckdb>=2.0",
        "flax",
        "fsspec",
        "gin-config>=0.5",
        "google-crc32c",
        "huggingface_hub>=1.28",
        "pyyaml",
        "importlib_resources",  # TFDS imports it without requiring it.
        "jinja2>=3.1.6",
        "ml_dtypes",
        # Of Numba, SeqIO, TensorFlow and TensorFlow Text we use private names, so each ends at the tested version.
        "numba<0.69",
        "numpy",
        "orjson",
        "regex",
        "sentencepiece>=0.2.0",
        "seqio>=0.0.20,<0.0.21",
        "tensorflow>=2.20,<2.23",
        "tensorflow-text>=2.20,<2.23",
        "tensorstore",
        "tiktoken",
        "tokenizers>=0.23,<2",
        "tqdm",
    ],
    extras_require={
        # sentencepiece 0.2.3 needs a protobuf that Beam refuses before 2.79.
        "cache": ["apache-beam>=2.70", "sentencepiece<0.2.3"],
        "array-record": ["array_record"],
        "gcs": ["gcsfs>=2026.4", "aiohttp>=3.11"],
        "s3": ["s3fs>=2026.4"],
        "parquet": ["pyarrow"],
        "testing": ["hypothesis"],
        # Without Beam, which would hold back the versions that a plain install gets. The Makefile adds it for one pass.
        "dev": [
            "array_record",
            "babel",
            "filelock",
            "flask",  # With flask-cors, for moto's server.
            "flask-cors",
            "gcp-storage-emulator",
            "gcsfs",
            "grain",
            "griffe2md",
            "hypothesis",
            "import-linter",
            "matplotlib",
            "moto[s3]",
            "mypy",
            "psutil",
            "pyarrow",
            "pytest",
            "pytest-xdist",
            "ruff",
            "s3fs",
            "safetensors",
            "setuptools",
        ],
    },
    entry_points={"console_scripts": ["seqio-vocabs = seqio_vocabs.cli.main:main"]},
)
