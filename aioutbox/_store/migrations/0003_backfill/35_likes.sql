-- schema.sql explains the columns, and likes_of() their content.
ALTER TABLE subscription ADD exact_likes text[], ADD rough_likes text[],
    ALTER exact_likes SET STORAGE MAIN, ALTER rough_likes SET STORAGE MAIN;
UPDATE subscription s SET (exact_likes, rough_likes) = (
    SELECT array_agg(spelled) FILTER (WHERE topic !~ '[[].*]'),
           coalesce(array_agg(spelled) FILTER (WHERE topic ~ '[[].*]'), '{}')
    FROM unnest(s.topics) topic, translate(
        regexp_replace(regexp_replace(topic, '[[].*]', '*'), E'[\\\\%_]', E'\\\\\\&', 'g'),
        '*?', '%_') spelled);
