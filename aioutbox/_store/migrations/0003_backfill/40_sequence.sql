-- The highest value of queue_seq that a claim has seen. No column owns it, so a script that resyncs
-- sequences leaves it alone.
CREATE SEQUENCE seen_seq;
