# ingress-nginx asks a Service named weirgate, whose trusted_proxies must name the controller's pods.
#
# It passes on only 401 and 403, and makes a 500 of any other refusal: give each policy `status = 403`.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: orders
  annotations:
    nginx.ingress.kubernetes.io/auth-url: http://weirgate.default.svc.cluster.local:8080/
spec:
  ingressClassName: nginx
  rules:
    - http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: { name: orders, port: { number: 80 } }
