CREATE TABLE IF NOT EXISTS customer_totals (
    customer text PRIMARY KEY,
    orders integer NOT NULL,
    spent numeric(14, 2) NOT NULL
);
