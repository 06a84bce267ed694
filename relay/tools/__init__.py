"""What operators run: each module looks at or repairs the outbox, the topics and the inboxes."""
