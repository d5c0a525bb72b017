"""Write IBM's sample of telecom customers as CSV tables. SOURCE is the data folder of Debian's r-cran-modeldata."""

import lzma
import sys
import warnings
import zlib
from pathlib import Path

import rdata

sys.path.append(str(Path(__file__).parents[1]))
import shards

DEBIAN_FOLDER = Path("/usr/lib/R/site-library/modeldata/data")


def customers(folder: Path):
    """R keeps a package's tables in one file of compressed records, with an index beside it."""
    offset, size = rdata.read_rds(folder / "Rdata.rdx")["variables"]["wa_churn"]
    record = (folder / "Rdata.rdb").read_bytes()[offset + 4 : offset + size]
    raw = [{"id": lzma.FILTER_LZMA2, "preset": 6}]
    data = lzma.decompress(record[1:], lzma.FORMAT_RAW, filters=raw) if record[:1] == b"Z" else zlib.decompress(record)
    return rdata.conversion.convert(rdata.parser.parse_data(data, extension=".rds"), default_encoding="ascii")


if __name__ == "__main__":
    args = shards.arguments(__file__, __doc__, DEBIAN_FOLDER)
    warnings.filterwarnings("ignore", "Missing constructor")  # a tibble is read as the data frame that it is
    table = customers(args.source).reset_index(drop=True)
    table.insert(0, "user_id", [f"C{number:05}" for number in table.index])
    test, train = table[table.index % 5 == 0], table[table.index % 5 > 0]
    # One branch has only customers who left, and the other only those who stayed.
    parts = {"test": test, "device-left": train[train.churn == "Yes"], "device-stayed": train[train.churn == "No"]}
    args.out.mkdir(parents=True, exist_ok=True)
    for name, part in parts.items():
        part.to_csv(args.out / f"{name}.csv", index=False, na_rep="\\N")
