"""The shop's tables, and its connection to them."""

import os
from decimal import Decimal

from sqlalchemy import Engine, Numeric, Text, create_engine, make_url
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    customer: Mapped[str] = mapped_column(Text)
    total: Mapped[Decimal] = mapped_column(Numeric(12, 2))
    status: Mapped[str] = mapped_column(Text, default="placed")


class CustomerTotal(Base):
    """What each customer has paid. Only the handler in totals.py writes it."""

    __tablename__ = "customer_totals"

    customer: Mapped[str] = mapped_column(Text, primary_key=True)
    paid: Mapped[Decimal] = mapped_column(Numeric(12, 2))


def make_engine() -> Engine:
    """The shop and the relay share a database, and so the variable that names it."""
    return create_engine(make_url(os.environ["RELAY_DATABASE_URL"]).set(drivername="postgresql+psycopg"))
