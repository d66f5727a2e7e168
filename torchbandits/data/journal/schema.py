"""The tables of a store."""

import sqlalchemy as sql

FORMAT = 1

_POSITION = sql.BigInteger().with_variant(sql.Integer(), "sqlite")  # there, the row's own key

TABLES = sql.MetaData()

ABOUT = sql.Table(
    "torchbandits_store",
    TABLES,
    sql.Column("format", sql.Integer, nullable=False),
    sql.Column("first_arms", sql.Text, nullable=False),  # a digest
)

JOURNAL = sql.Table(
    "torchbandits_journal",
    TABLES,
    sql.Column("position", _POSITION, primary_key=True, autoincrement=False),
    sql.Column("kind", sql.Text, nullable=False),
    sql.Column("time", sql.Double, nullable=False),
    sql.Column("id", sql.Text, index=True),
    sql.Column("reward", sql.Double),
    sql.Column("record", sql.Text),
    sql.Column("arrays", sql.LargeBinary),
)

SNAPSHOTS = sql.Table(
    "torchbandits_snapshots",
    TABLES,
    sql.Column("position", _POSITION, primary_key=True, autoincrement=False),
    sql.Column("state", sql.LargeBinary, nullable=False),
)
