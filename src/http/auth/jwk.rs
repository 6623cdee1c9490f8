//! One public key of a JWKS, and the tokens that it may verify.

use jsonwebtoken::jwk::{AlgorithmParameters, EllipticCurve, Jwk, KeyOperations, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Header};

pub struct SigningKey {
    id: Option<String>,
    /// The algorithms that the key's `kty`, `crv` and `alg` all allow.
    algorithms: Vec<Algorithm>,
    pub decoding_key: DecodingKey,
}

impl SigningKey {
    /// Returns `None` if the JWK is malformed, symmetric, unsupported or not for signatures.
    pub fn from_json(json: serde_json::Value) -> Option<Self> {
        let jwk: Jwk = serde_json::from_value(json).ok()?;
        let decoding_key = DecodingKey::from_jwk(&jwk).ok()?;
        let Jwk { common, algorithm: parameters } = jwk;
        if common.public_key_use.is_some_and(|usage| usage != PublicKeyUse::Signature)
            || common.key_operations.is_some_and(|list| !list.contains(&KeyOperations::Verify))
        {
            return None;
        }
        let mut algorithms = match parameters {
            AlgorithmParameters::RSA(_) => AlgorithmFamily::Rsa.algorithms().to_vec(),
            AlgorithmParameters::EllipticCurve(key) => match key.curve {
                EllipticCurve::P256 => vec![Algorithm::ES256],
                EllipticCurve::P384 => vec![Algorithm::ES384],
                _ => return None,
            },
            AlgorithmParameters::OctetKeyPair(key) if key.curve == EllipticCurve::Ed25519 => {
                vec![Algorithm::EdDSA]
            }
            _ => return None,
        };
        if let Some(declared) = common.key_algorithm {
            algorithms.retain(|&algorithm| declared == algorithm.into());
        }
        (!algorithms.is_empty()).then_some(Self { id: common.key_id, algorithms, decoding_key })
    }

    /// A header without `kid` matches every key that allows its `alg`.
    pub fn matches_header(&self, header: &Header) -> bool {
        self.algorithms.contains(&header.alg) && (header.kid.is_none() || header.kid == self.id)
    }
}
