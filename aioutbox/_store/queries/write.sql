-- name: write_one
SELECT {schema}.write_one($1, $2, $3, $4, $5, $6, NULL)

-- name: write_one_inline
-- The same as write_one, less the function call. That is faster only if the driver prepares it.
WITH logged AS (
    INSERT INTO {schema}.log (seq, id, topic, key, content_type, headers, payload)
    VALUES ({schema}.next_seq(), $1::text::uuid, $2, $3, $4, $5::text::json, $6)
    ON CONFLICT DO NOTHING
    RETURNING seq, id, topic, {schema}.key_hash(key), {schema}.record_size(payload, headers::text)
)
INSERT INTO {schema}.queue (seq, id, topic, key_hash, size)
SELECT * FROM logged WHERE {schema}.wake() IS NOT NULL

-- name: write_scheduled
SELECT {schema}.write_one($1, $2, $3, $4, $5, $6, $7)

-- name: write_batch
SELECT {schema}.write_batch($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
