CREATE VIRTUAL TABLE policies USING fts5(title, text, tokenize = porter);

INSERT INTO policies VALUES
    ('Returns', 'An item may be returned for a full refund within 30 days of delivery. After that there is no refund.'),
    ('Damage', 'An item that arrived damaged, cracked or broken is refunded in full. It need not be sent back.'),
    ('Orders in transit', 'An order that has not been delivered can''t be refunded yet. Delivery takes up to 5 working days.'),
    ('Store credit', 'A refund goes to the original payment, or to store credit if the customer prefers.'),
    ('Disputes', 'A chargeback, an injury or a legal claim is always handed to a person.');

CREATE TABLE orders (
    id TEXT PRIMARY KEY,
    customer TEXT NOT NULL,
    item TEXT NOT NULL,
    paid_cents INTEGER NOT NULL,
    refundable_cents INTEGER NOT NULL,
    days_since_delivery INTEGER  -- NULL while it is in transit.
);

INSERT INTO orders VALUES
    ('1042', 'c7', 'Espresso machine', 24900, 24900, 3),
    ('1043', 'c7', 'Milk jug', 1800, 1800, 12),
    ('1017', 'c7', 'Cast iron pan', 4500, 4500, 74),
    ('1051', 'c7', 'Bread knife', 3200, 3200, NULL),
    ('2001', 'c9', 'Stand mixer', 38900, 38900, 8),
    ('2002', 'c9', 'Kettle', 5900, 0, 20);
