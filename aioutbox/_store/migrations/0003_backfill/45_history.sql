-- What happened to a record. schema.sql explains the columns.
ALTER TABLE queue ADD failures jsonb;
ALTER TABLE done ADD failures jsonb, ADD code jsonb;
