CREATE TABLE held_seats (seat integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY, booking text NOT NULL);
CREATE TABLE card_charges (seat integer NOT NULL, price integer NOT NULL);
