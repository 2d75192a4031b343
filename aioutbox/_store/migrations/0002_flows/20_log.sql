ALTER TABLE log
    ADD tenant text,
    ADD deliver_at timestamptz,
    ADD expires_at timestamptz,
    ADD erased boolean NOT NULL DEFAULT false,
    -- A record keeps its seq. Each replay draws one of its own, and lists it here.
    ADD replays bigint[],
    -- A record can be cancelled only while no publish of it may have started. This keeps that
    -- known once its done deliveries have been pruned.
    ADD tried boolean NOT NULL DEFAULT false;

-- In any other encoding, text can be stored that has no UTF-8 form, and one such row would fail
-- every claim. Writes to a UTF-8 database need no check, and pay for none.
-- An undelivered record that already has such text fails, with those bytes spelled in octal.
CREATE FUNCTION escaped_unless_utf8(value text) RETURNS text
LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM convert_to(value, 'UTF8');
    RETURN value;
EXCEPTION WHEN character_not_in_repertoire OR untranslatable_character THEN
    RETURN encode(convert_to(value, getdatabaseencoding()), 'escape');
END $$;

DO $$
BEGIN
    IF getdatabaseencoding() = 'UTF8' THEN
        RETURN;
    END IF;
    WITH mended AS (
        UPDATE log l
        SET topic = escaped_unless_utf8(l.topic), key = escaped_unless_utf8(l.key),
            content_type = escaped_unless_utf8(l.content_type),
            headers = CASE WHEN escaped_unless_utf8(l.headers::text) <> l.headers::text
                THEN json_build_object('escaped', escaped_unless_utf8(l.headers::text))
                ELSE l.headers END
        FROM queue q
        WHERE q.id = l.id
          AND escaped_unless_utf8(concat_ws(' ', l.topic, l.content_type, l.key, l.headers))
              <> concat_ws(' ', l.topic, l.content_type, l.key, l.headers)
        RETURNING q.seq, l.topic
    )
    UPDATE queue q
    SET topic = m.topic, state = 'failed', failed_at = now(),
        last_error = 'Its text was not valid as UTF-8, and has been escaped.'
    FROM mended m WHERE q.seq = m.seq;

    ALTER TABLE log ADD CONSTRAINT text_has_utf8_form CHECK (convert_to(
        topic || ' ' || content_type || ' ' || coalesce(key, '') || ' '
            || coalesce(tenant, '') || ' ' || coalesce(headers::text, ''), 'UTF8') IS NOT NULL) NOT VALID;
END $$;
DROP FUNCTION escaped_unless_utf8(text);

-- Scripts that resync sequences after a move look for a column that owns one, or defaults to it.
-- That is the log's, since the queue may be empty.
DO $$
BEGIN
    EXECUTE 'ALTER SEQUENCE queue_seq OWNER TO '
        || (SELECT c.relowner::regrole FROM pg_class c WHERE c.oid = 'log'::regclass);
END $$;
ALTER SEQUENCE queue_seq OWNED BY log.seq;
ALTER TABLE log ALTER seq SET DEFAULT nextval('queue_seq');

-- A subscription that is given the history must not get a scheduled record early.
UPDATE log l SET deliver_at = q.ready_at FROM queue q
WHERE q.id = l.id AND q.state = 'due' AND q.ready_at > now();

-- A record with no key and no tenant enters neither. Writers wait while they are built, so a large
-- outbox can build the first one beforehand, CONCURRENTLY.
CREATE INDEX IF NOT EXISTS log_key ON log (hashtextextended(key COLLATE "C", 0), created_at)
    WHERE key IS NOT NULL;
CREATE INDEX log_tenant ON log (hashtextextended(tenant COLLATE "C", 0), created_at)
    WHERE tenant IS NOT NULL;
