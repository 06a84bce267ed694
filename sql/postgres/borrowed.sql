-- Statements for the application's own connection.

-- name: nothing
SELECT 1;

-- name: begin
BEGIN;

-- name: commit
COMMIT;

-- name: roll_back
ROLLBACK;

-- name: savepoint
SAVEPOINT relay_borrowed;

-- name: roll_back_to_savepoint
ROLLBACK TO relay_borrowed;

-- name: release
RELEASE relay_borrowed;

-- name: setting
SELECT current_setting(%(name)s);
