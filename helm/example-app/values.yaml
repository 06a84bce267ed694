image: order-service:1.0.0
# The seconds that the application itself needs to stop. The sidecar is stopped after it.
gracePeriod: 30
# A namespace that enforces the `restricted` level refuses the whole pod without this.
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}

outbox-relay:
  publisher:
    mode: sidecar
  database:
    existingSecret: orders-database
  kafka:
    brokers: kafka:9092
  settings:
    outbox:
      # Publishes the application's last events, in case this pod is the last one.
      drain_on_stop: 15s
