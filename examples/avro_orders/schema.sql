CREATE TABLE orders (
    id text PRIMARY KEY,
    version bigint NOT NULL,
    status text NOT NULL,
    placed_at timestamptz NOT NULL,
    channel text NOT NULL
);

CREATE TABLE order_items (
    order_id text NOT NULL REFERENCES orders,
    line integer NOT NULL,
    sku text NOT NULL,
    quantity integer NOT NULL,
    price numeric(12, 2) NOT NULL,
    PRIMARY KEY (order_id, line)
);
