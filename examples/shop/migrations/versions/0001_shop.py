"""Create the shop's tables and the relay's, in one transaction."""

import sqlalchemy as sa
from alembic import op

import relay.schema

revision = "0001"
down_revision = None


def upgrade():
    relay.schema.upgrade(op.get_bind())
    op.create_table(
        "orders",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("customer", sa.Text, nullable=False),
        sa.Column("total", sa.Numeric(12, 2), nullable=False),
        sa.Column("status", sa.Text, nullable=False),
    )
    op.create_table(
        "customer_totals",
        sa.Column("customer", sa.Text, primary_key=True),
        sa.Column("paid", sa.Numeric(12, 2), nullable=False),
    )


def downgrade():
    # The relay's tables stay, since they may hold events that are not yet sent.
    op.drop_table("customer_totals")
    op.drop_table("orders")
