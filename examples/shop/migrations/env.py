from alembic import context
from shop.database import Base, make_engine

from relay.schema import autogenerate_filters

engine = make_engine()
with engine.connect() as connection:
    context.configure(
        connection=connection, target_metadata=Base.metadata, **autogenerate_filters(connection)
    )
    with context.begin_transaction():
        context.run_migrations()
engine.dispose()
