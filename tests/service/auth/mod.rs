//! Bearer tokens. This file has the token signer and the assertions that both modules use.

mod claims;
mod keys;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa;
use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_FIXED_SIGNING, ECDSA_P384_SHA384_FIXED_SIGNING, EcdsaKeyPair, Ed25519KeyPair,
};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp};
use xtask::local::{AUDIENCE, ISSUER};

use crate::harness::*;

#[derive(Clone)]
struct Signer {
    header: Header,
    key: EncodingKey,
}

impl Signer {
    fn from_secret(secret: &str) -> Result<Self> {
        let key = EncodingKey::from_secret(secret.as_bytes())?;
        Ok(Self { header: Header::new(Algorithm::HS256), key })
    }

    fn generate(key_id: &str, algorithm: Algorithm) -> Result<Self> {
        let generate_ecdsa = |curve| -> Result<_> {
            Ok(EncodingKey::from_ec_der(EcdsaKeyPair::generate(curve)?.to_pkcs8v1()?.as_ref()))
        };
        let key = match algorithm {
            Algorithm::ES256 => generate_ecdsa(&ECDSA_P256_SHA256_FIXED_SIGNING)?,
            Algorithm::ES384 => generate_ecdsa(&ECDSA_P384_SHA384_FIXED_SIGNING)?,
            Algorithm::EdDSA => {
                EncodingKey::from_ed_der(Ed25519KeyPair::generate()?.to_pkcs8v1()?.as_ref())
            }
            _ => {
                let pair = rsa::KeyPair::generate(rsa::KeySize::Rsa2048)?;
                // PKCS #8 is a header of 26 bytes before the PKCS #1 that the library takes.
                EncodingKey::from_rsa_der(&pair.as_der()?.as_ref()[26..])
            }
        };
        Ok(Self { header: Header { kid: Some(key_id.into()), ..Header::new(algorithm) }, key })
    }

    fn with_header(&self, edit: impl FnOnce(&mut Header)) -> Self {
        let mut signer = self.clone();
        edit(&mut signer.header);
        signer
    }

    fn to_jwk(&self) -> Result<Value> {
        let jwk = json!(Jwk::from_encoding_key(&self.key, self.header.alg)?);
        Ok(merge_fields(jwk, json!({"kid": self.header.kid})))
    }

    /// Signs valid claims, merged with `changes`.
    fn sign(&self, changes: Value) -> String {
        let claims = json!({"iss": ISSUER, "aud": ["other", AUDIENCE], "sub": "alice",
            "exp": get_current_timestamp() + 600, "scope": "read admin", "email": "a@example.com"});
        jsonwebtoken::encode(&self.header, &merge_fields(claims, changes), &self.key).unwrap()
    }
}

/// Sets the fields of `changes` in `object`. A null removes the field.
fn merge_fields(mut object: Value, changes: Value) -> Value {
    let fields = object.as_object_mut().unwrap();
    fields.extend(changes.as_object().unwrap().clone());
    fields.retain(|_, value| !value.is_null());
    object
}

fn build_request(token: &str) -> String {
    wire::request("GET /admin", &[&format!("authorization: bearer {token}")], "")
}

async fn get_status(service: &Service, token: &str) -> u16 {
    wire::call(service.addr, &build_request(token)).await.unwrap().status
}

/// Asserts a 401, and a log line that contains `cause` but not the token's signature or claims.
async fn assert_refused(service: &Service, token: &str, cause: &str) -> Result<()> {
    let response = wire::call(service.addr, &build_request(token)).await?;
    let actual = (response.status, response.header("www-authenticate"));
    assert_eq!(actual, (401, Some("Bearer")), "expected a refusal for {cause}");
    let line = service.line("request_id", response.header("x-request-id").unwrap()).await?;
    assert_has(line["error"].as_str().unwrap(), cause);
    assert!(token.split('.').all(|part| part.is_empty() || !line.to_string().contains(part)));
    Ok(())
}
