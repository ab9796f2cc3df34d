apiVersion: apps/v1
kind: Deployment
metadata:
  name: cromford-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app: cromford-gateway}
  template:
    metadata:
      labels: {app: cromford-gateway}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true}
      containers:
        - name: gateway
          image: cromford
          command: [cromford, serve, --host, 0.0.0.0, --port, "8080"]
          workingDir: /shop
          envFrom: [{secretRef: {name: cromford-gateway}}]
          volumeMounts: [{name: settings, mountPath: /shop}, {name: kafka, mountPath: /secrets}]
          ports: [{name: http, containerPort: 8080}]
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 10, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /ready, port: http}, timeoutSeconds: 5}
          resources:
            requests: {cpu: "1", memory: 4Gi}
      volumes:
        - {name: settings, configMap: {name: cromford}}
        - {name: kafka, secret: {secretName: cromford-kafka}}
---
apiVersion: v1
kind: Service
metadata:
  name: cromford-gateway
spec:
  selector: {app: cromford-gateway}
  ports: [{name: http, port: 8080, targetPort: http}]
