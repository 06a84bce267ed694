CREATE TABLE IF NOT EXISTS order_read_model (
    order_id bigint PRIMARY KEY,
    customer text NOT NULL,
    total numeric(12, 2) NOT NULL,
    status text NOT NULL,
    version bigint NOT NULL,
    updated_at timestamptz NOT NULL
);
