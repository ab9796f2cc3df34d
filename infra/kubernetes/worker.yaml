apiVersion: apps/v1
kind: Deployment
metadata:
  name: cromford-worker
spec:
  replicas: 1
  selector:
    matchLabels: {app: cromford-worker}
  template:
    metadata:
      labels: {app: cromford-worker}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true}
      containers:
        - name: worker
          image: cromford
          command: [cromford, worker]
          workingDir: /shop
          volumeMounts: [{name: settings, mountPath: /shop}, {name: kafka, mountPath: /secrets}]
          # For a GPU, use an image with the gpu extra, and add the limit nvidia.com/gpu: 1.
          resources:
            requests: {cpu: "2", memory: 4Gi}
      volumes:
        - {name: settings, configMap: {name: cromford}}
        - {name: kafka, secret: {secretName: cromford-kafka}}
