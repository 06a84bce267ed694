-- name: begin
SELECT repeated, response::text
FROM {schema}.idempotency_begin(%(scope)s::text, %(key)s::text, %(request)s::text, %(keep)s::text::interval);

-- name: finish
SELECT {schema}.idempotency_finish(%(scope)s::text, %(key)s::text, %(response)s::text::jsonb)::text;
