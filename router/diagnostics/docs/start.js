// By default Swagger UI would send the document's address to a validator on the internet.
SwaggerUIBundle({ url: "openapi.json", dom_id: "#api", deepLinking: true, validatorUrl: null });
