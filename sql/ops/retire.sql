-- Queries of `relay retire`. {sink} is the sink's name and {table} is the inbox.

-- name: contents
SELECT (SELECT count(*) FROM {schema}.offsets WHERE sink = {sink}),
       (SELECT count(*) FROM {schema}.sink_patterns WHERE sink = {sink}),
       count(*), count(*) FILTER (WHERE processed_at IS NULL),
       (SELECT count(*) FROM {schema}.sink_events WHERE sink = {sink} AND hold IS NOT NULL)
FROM {table} WHERE consumer_name = {sink};

-- name: lock_holds
-- A retry or a call that is being recorded ends first, and so leaves no dedup record behind.
SELECT FROM {schema}.sink_holds WHERE sink = {sink} ORDER BY hold FOR UPDATE;

-- name: remove
WITH dedup AS (DELETE FROM {table} WHERE consumer_name = {sink}),
     offsets AS (DELETE FROM {schema}.offsets WHERE sink = {sink}),
     patterns AS (DELETE FROM {schema}.sink_patterns WHERE sink = {sink}),
     holds AS (DELETE FROM {schema}.sink_holds WHERE sink = {sink}),
     events AS (DELETE FROM {schema}.sink_events WHERE sink = {sink}),
     sequences AS (DELETE FROM {schema}.sink_sequences WHERE sink = {sink}),
     calls AS (DELETE FROM {schema}.sink_calls WHERE sink = {sink})
INSERT INTO {schema}.retired_sinks (sink) VALUES ({sink}) ON CONFLICT (sink) DO UPDATE SET at = now();
