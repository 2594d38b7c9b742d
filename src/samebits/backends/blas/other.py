"""Any other BLAS, by its path."""

from typing import ClassVar

from samebits.backends import options as parse
from samebits.backends.blas.library import Library, load
from samebits.backends.blas.runner import Blas
from samebits.backends.options import Options, Parser


class OtherBlas(Blas):
    summary = "eager, with matrix products by any BLAS: blas:path=libblas.so"
    accepts: ClassVar[dict[str, Parser]] = Blas.accepts | {"path": parse.file}

    @classmethod
    def missing(cls, options: Options) -> str | None:
        return super().missing(options) if "path" in options else "it names no library: write blas:path=libblas.so"

    @classmethod
    def typical_options(cls) -> Options:
        return {"path": ""}

    def load(self) -> Library:
        path = self.options["path"]
        return Library(load(str(path.absolute())), path.name)
