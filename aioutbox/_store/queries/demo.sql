-- The business table of `aioutbox demo`, in its throwaway database.

-- name: demo_create_orders
CREATE TABLE orders (
    number   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    customer text NOT NULL,
    cents    integer NOT NULL
);

-- name: demo_place_order
INSERT INTO orders (customer, cents) VALUES ($1, $2) RETURNING number;

-- name: demo_orders
SELECT number FROM orders;
