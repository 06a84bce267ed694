CREATE ROLE orders LOGIN PASSWORD 'orders';
CREATE DATABASE orders OWNER orders;
CREATE ROLE views LOGIN PASSWORD 'views';
CREATE DATABASE views OWNER views;

\connect views
SET ROLE views;
\include /examples/read_model/schema.sql
